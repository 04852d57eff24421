# tunecast run configs/banking77-small.yaml
#
# Banking77: online-banking questions with 77 intents, collected and labelled by PolyAI (CC BY 4.0).
# These settings were chosen on 1,500 of the training rows. The test rows are only scored.
name: banking77-small
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/train.csv
  eval: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/test.csv
  prompt: "{text}"
  response: "{category}"
tokenizer:
  chat_template: bare.jinja
prune:
  layers: 6
  vocabulary: true
  label_tokens: true
train:
  method: full
  learning_rate: 6.0e-4
  batch_size: 32
  epochs: 7
  warmup_ratio: 0.05
  weight_decay: 0.05
  neftune_noise_alpha: 10
  max_length: 256
export:
  quants: [Q4_0]
verify:
  samples: 500
  max_tokens: 16
