"""llama.cpp, chat templates, and the one way to ask a file. Nothing here needs torch."""
