import os
import shutil
from functools import cache

import pytest
from hypothesis import settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Only the tests that name a card use one.
os.environ["OUTRIDER_DEVICE"] = "cpu"
# Without a card, its kernels run in Triton's interpreter, which has to be chosen before Triton is imported.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Return the folder of a tiny random model, by architecture."""
    from support.models import save_tiny_model

    @cache
    def folder(architecture="llama"):
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture)

    return folder


@pytest.fixture(scope="session")
def colour_model(tmp_path_factory):
    from support.colours import save_colour_model

    return save_colour_model(tmp_path_factory.mktemp("colours"))
