"""A multi-turn environment to copy. Train on it with `triga train examples/reasoning/word_game.yaml`.

The player must name a secret word, and no other. Only the reply to a wrong guess tells which it is, so a player that
does not read the replies wins about one game in a hundred.
"""

import random
import re

NOUNS = """
apple arrow basket beach bell bird boat bone book bottle box bread bridge brush cake camera candle car castle cat
chair cheese church city clock cloud coat coffee corn cow crown cup desk dog door dragon dream drum duck eagle earth
egg engine farm feather field finger fire fish flag flower forest fox frog garden gate ghost glass goat gold grass
hammer hand hat heart hill honey horse house ice island jacket king kitchen knife ladder lake lamp leaf lemon letter
lion map market milk mirror money monkey moon mountain mouse music nest night ocean orange paper pen piano pig planet
queen rabbit rain ring river road rock roof rope rose salt sand school sheep ship shirt shoe silver snake snow soup
spider star stone storm street sugar sun sword table tiger tower train tree valley village wall water wheel wind
window winter wolf
"""
WORDS = NOUNS.split()
HINTS = ["No. It is not {wrong}, it is {secret}.", "No. It is {secret}, not {wrong}."]


class WordGame:
    """Each episode gets an object of its own. With `blank`, the replies say nothing, as a control."""

    def __init__(self, blank=False):
        self.blank = blank

    def reset(self, task):
        self.random = random.Random(task["seed"])  # A group's episodes share their seed, and so their secret.
        self.secret = self.random.choice(WORDS)
        return [{"role": "system", "content": "Say one word."}, {"role": "user", "content": "Guess my word."}]

    def step(self, reply):
        """Return what the model reads next, this turn's reward, and whether the game is over."""
        named = set(re.findall("[a-z]+", reply.lower())) & set(WORDS)
        if named == {self.secret}:
            return "Yes.", 1.0, True
        wrong = self.random.choice([word for word in WORDS if word != self.secret])
        hint = self.random.choice(HINTS).format(secret=self.secret, wrong=wrong)
        return "No." if self.blank else hint, 0.0, False
