"""python examples/embodied/train.py [--config-name RECIPE] [key=value ...]"""

from triga.cli import train_script

if __name__ == "__main__":
    raise SystemExit(train_script("maniskill_ppo_smallvla"))
