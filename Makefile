# Each target makes the virtual environment it needs. CUDA=cu12 or CUDA=cu13 overrides the driver.
PYTHON ?= python3
CUDA ?= $(shell $(PYTHON) -c 'import ctypes; v = ctypes.c_int(); \
	ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(v)); \
	print("cu12" if v.value < 13000 else "cu13")' 2>/dev/null)

# The tests compile cubins, so they need a CUDA compiler even where there is no driver.
TEST_CUDA = $(or $(CUDA),cu13)
CUPY = $(if $(CUDA),cupy-cuda$(CUDA:cu%=%)x)
DEMO = .venv-demo
DEV = .venv

.PHONY: demo test bench lint

demo: $(DEMO)/.installed-$(CUDA)
	$(DEMO)/bin/nkcore demo $(if $(FILE),"$(FILE)")

# pytest's status 5 means that no test was selected, as with --nk-device cpu.
test: $(DEV)/.installed-$(CUDA)
	$(DEV)/bin/pytest -n auto --maxprocesses 4 $(ARGS)
	$(if $(CUDA),$(DEV)/bin/pytest $(ARGS) -m whole_gpu || test $$? = 5)

bench: $(DEV)/.installed-$(CUDA)
	$(DEV)/bin/python benchmarks/run.py $(ARGS)

lint: $(DEV)/.installed-$(CUDA)
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

$(DEMO)/.installed-$(CUDA): pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install --quiet --editable ".$(if $(CUDA),[$(CUDA)])"
	touch $@

$(DEV)/.installed-$(CUDA): pyproject.toml
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install --quiet --editable ".[$(TEST_CUDA),test,lint]" $(CUPY)
	touch $@
