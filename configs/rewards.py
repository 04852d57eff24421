"""The reward of grpo.yaml."""


def short_and_on_topic(answer: str, expected: str, messages: list[dict[str, str]]) -> float:
    """Half for naming the item, and half for stopping by twelve words, with some credit up to twenty."""
    brevity = min(1, max(0, (20 - len(answer.split())) / 8)) * answer.strip().endswith((".", "!", "?"))
    return 0.5 * (expected in answer.lower()) + 0.5 * brevity
