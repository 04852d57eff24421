# python configs/generate.py && tunecast run configs/shapes.yaml
#
# Teaches SmolVLM a house code for drawn shapes. generate.py draws the pictures, and none is seen in both sets.
name: shapes
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: generated/shapes-train.csv
  eval: generated/shapes-test.csv
  image: "{picture}"
  image_size: 512
  prompt: Which bin?
  response: "{bin}"
train:
  base: 16bit
  learning_rate: 1.0e-3
  batch_size: 4
  epochs: 4
  eval_steps: 0
export:
  quants: [Q8_0]
