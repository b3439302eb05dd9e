"""Loading a model, its chat format, adapters, attention and kernels: what sampling and training share."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
