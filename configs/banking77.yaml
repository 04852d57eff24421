# tunecast run configs/banking77.yaml
#
# Banking77: online-banking questions with 77 intents, collected and labelled by PolyAI (CC BY 4.0).
name: banking77
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/train.csv
  eval: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/test.csv
  system: Name the intent.
  prompt: "{text}"
  response: "{category}"
train:
  base: nf4
  rank: 16
  alpha: 32
  learning_rate: 1.0e-3
  batch_size: 16
  max_steps: 160
  max_length: 512
  seed: 0
export:
  quants: [Q8_0, Q4_K_M]
verify:
  samples: 200
