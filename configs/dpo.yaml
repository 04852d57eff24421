# python configs/generate.py && tunecast run configs/dpo.yaml
#
# Teaches SmolLM2 to put a complaint right at once, and not to ask for an order number. The pairs are model-written.
name: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  base: 16bit   # quantizing can erase so small a change from NF4 weights
phases:
  - method: dpo
    data: generated/pairs.csv
    system: You work in a shop.
    holdout: 0.2
    learning_rate: 2.0e-4
    max_steps: 20
