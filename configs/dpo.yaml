# python configs/generate.py && tunecast run configs/dpo.yaml
#
# Teaches SmolLM2 to ask for the order number before it promises anything. The pairs are model-written.
name: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
phases:
  - method: dpo
    data: generated/pairs.csv
    system: You work in a shop.
    holdout: 0.2
    learning_rate: 2.0e-4
    max_steps: 20
