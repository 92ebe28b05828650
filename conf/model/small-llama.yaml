# A Llama from random weights. Its rows are multiples of 256 wide, as K-quants need.
new_tokenizer_size: 2048
config:
  model_type: llama
  hidden_size: 256
  intermediate_size: 768
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 4
  max_position_embeddings: 1024
  tie_word_embeddings: true
