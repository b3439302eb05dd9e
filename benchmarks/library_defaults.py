"""A benchmark that loads PyTorch itself imports this first, to run with the settings that outrider has."""

from outrider.process import set_library_defaults

set_library_defaults()
