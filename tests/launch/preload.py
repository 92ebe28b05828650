"""What every launch imports, loaded once in the process that they are forked from."""

import peft  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401
import wandb  # noqa: F401

import cogexp.flows.run
import cogexp.report.summary
import cogexp.train  # noqa: F401
