# python configs/generate.py && tunecast run configs/grpo.yaml
#
# Rewards SmolLM2 for a short answer that names the customer's item.
name: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
train:
  base: 16bit   # quantizing can erase so small a change from NF4 weights
phases:
  - method: grpo
    data: generated/prompts.csv
    system: You work in a shop.
    holdout: 0.12
    reward: rewards.py:short_and_on_topic
    learning_rate: 4.0e-4
    max_tokens: 24
    max_steps: 20
