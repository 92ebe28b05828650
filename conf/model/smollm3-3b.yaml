# A thinking model: +data.template_kwargs.enable_thinking=false turns that off.
name: HuggingFaceTB/SmolLM3-3B
