"""Every launch in this folder also checks the compiler for both targets, and has no race."""

import functools

import pytest
from targets import changed_by, writes_on_both

import nkcore as nk
from nkcore._kernel.launch import Launch


@pytest.fixture(autouse=True)
def _inferred_writes_cover_each_run(monkeypatch):
    launch, checked = Launch.__call__, set()

    def check_and_launch(self, *args):
        kernel = self._kernel
        if (key := (kernel, kernel._state.read(args, None).signature)) not in checked:
            checked.add(key)
            nk.testing.assert_race_free(self, *args)
            changed = changed_by(functools.partial(launch, self), *args)
            assert changed <= writes_on_both(kernel, *args)
        launch(self, *args)

    monkeypatch.setattr(Launch, "__call__", check_and_launch)
    yield
    assert checked
