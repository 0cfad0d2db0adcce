"""RMS normalisation as a JAX operation, from a prebuilt C++ kernel."""

from importlib.resources import files

import jaxsplice as js

rms_norm = js.cpp.load_library(files(__name__) / "librms_norm.so").rms_norm
