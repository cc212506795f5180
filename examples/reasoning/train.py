"""python examples/reasoning/train.py [--config-name RECIPE] [key=value ...]"""

from triga.cli import train_script

if __name__ == "__main__":
    raise SystemExit(train_script("arithmetic_grpo_smollm"))
