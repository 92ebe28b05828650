# A model with state. The keys after the tokenizer's go to its constructor.
_target_: cogexp.models.memory.MemoryLanguageModel
new_tokenizer_size: 1024
width: 128
layers: 2
max_length: ${data.max_length}
slots: 64
