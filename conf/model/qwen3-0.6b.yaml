# A thinking model: +data.template_kwargs.enable_thinking=false turns that off.
name: Qwen/Qwen3-0.6B
