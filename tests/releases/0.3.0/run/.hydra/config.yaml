model:
  name: null
  revision: null
  config:
    model_type: llama
    hidden_size: 32
    intermediate_size: 32
    num_hidden_layers: 1
    num_attention_heads: 1
    num_key_value_heads: 1
    max_position_embeddings: 1024
    tie_word_embeddings: true
  tokenizer: null
  new_tokenizer_size: 300
  resize_embeddings: false
  lora_rank: 0
  lora_alpha: null
  lora_dropout: 0.0
  lora_targets: []
  lora_embeddings: false
  load_in_4bit: false
  _target_: null
data:
  path: faq.jsonl
  eval_path: null
  test_path: null
  unlabelled: null
  off_topic: null
  subset: null
  split: train
  eval_split: null
  eval_fraction: 0.1
  split_seed: 0
  columns: {}
  tools: null
  system: null
  encoding: null
  max_length: 256
  shuffle: true
  skip_bad_rows: false
  template_kwargs: {}
objective:
  name: sft
  teacher: null
  teacher_model: null
  write_rows: 0
  top_k: 32
  teacher_weight: 0.75
  beta: 0.1
  reward: null
  group_size: 8
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.002
  weight_decay: 0.1
  schedule: wsd
  warmup_ratio: 0.05
  warmup_steps: null
  decay_ratio: 0.2
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
precision:
  name: fp32
trainer:
  global_batch_size: 8
  epochs: null
  max_steps: 10
  max_grad_norm: 1.0
  eval_examples: 128
  resume_from: null
  micro_tokens: 2048
  fast: true
  gradient_checkpointing: false
  device: auto
  strategy: ddp
  save_steps: 6
  keep_checkpoints: 2
callbacks:
  eval:
    every: 200
  early_stopping:
    patience: 0
    min_delta: 0.0
  samples:
    prompts: []
    every: 100
    max_new_tokens: 64
    num_beams: 1
    temperature: 0.0
    top_k: 0
    top_p: 1.0
    repetition_penalty: 1.0
  cognitive_state:
    log_every: 100
  epoch_loss: true
  checkpoint_table: true
shrink:
  vocabulary: false
  common_tokens: 1000
  layers: null
  mlp: null
  hidden: null
  effort: 1.0
  search: false
  method: auto
  encoder: auto
  minutes: null
fallback:
  reply: null
  rate: 0.05
gguf_eval:
  max_examples: null
  scorers: auto
  judge: null
  judge_model: null
  rubric: null
  general: null
  text: null
  text_chunks: 16
  tools: null
  mcp: null
  grammar: false
  max_reply_tokens: null
  gpu_layers: auto
  threads: null
  reference: F16
  converter: null
  quant: Q8_0
  method: plain
  calibration: null
  calibration_tokens: 16384
  tuning_tokens: 32768
  training_tokens: null
  target_mb: null
  enabled: true
pick:
  metric: auto
  against: best
  accuracy_tolerance: null
  loss_tolerance: 0.1
  max_mb: null
logger:
  name: none
  group: null
  tags: []
  upload_examples: false
  upload_checkpoints: false
  upload_gguf: false
  project: cogexp
  entity: null
  offline: false
  tracking_uri: null
  experiment: cogexp
hub:
  push: false
  repo_id: null
  private: true
seed: 0
store: tmptyot60r1
fresh: false
