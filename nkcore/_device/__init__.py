"""The public handles: devices, streams, events and pools."""

from nkcore._device.core import Device, by_uuid, context_of, default_context, device, devices
from nkcore._device.pool import Pool, as_peer, heap_of
from nkcore._device.resource import MemoryResource, allocate, check_resource, device_of, place
from nkcore._device.stream import Event, Point, Stream, as_stream, point_of, same_device, state_of
