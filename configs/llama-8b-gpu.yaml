# tunecast run configs/llama-8b-gpu.yaml data.train=conversations.jsonl
#
# An 8B model on one NVIDIA GPU. It is gated: accept its terms on the Hub, then run `hf auth login`.
name: assistant
model: meta-llama/Llama-3.1-8B-Instruct
data:
  train: conversations.jsonl   # any known chat format
train:
  base: nf4
  rank: 16
  alpha: 32
  learning_rate: 2.0e-4
  batch_size: 1
  gradient_accumulation_steps: 16
  epochs: 1
  max_length: 2048
export:
  quants: [Q4_K_M]
  free_scratch: true
verify:
  samples: 100
