"""Numbers as exact fractions, and the units that follow them."""

import re
from fractions import Fraction
from string import ascii_lowercase

_NUMBER = re.compile(
    r"""(?P<sign>[-+]?)\ ?
    (?: (?:(?P<whole>\d+)\ ?)? \\frac\{(?P<top>-?\d+)\}\{(?P<bottom>-?\d+)\}
      | (?:(?P<whole2>\d+)\ )? (?P<top2>\d+)\ ?/\ ?(?P<bottom2>\d+)
      | (?P<start>\d*\.\d*) \\overline\{(?P<period>\d+)\}
      | (?P<decimal>\d+(?:\.\d+)?|\.\d+)
        (?:[eE](?P<power>[-+]?\d{1,3}) | \ ?\\(?:times|cdot)\ ?10\^\{(?P<power2>-?\d{1,3})\})?
    )
    (?:\ (?P<scale>hundred|thousand|million|billion|trillion|dozen))?""",
    re.VERBOSE | re.ASCII,
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_MEASURED = re.compile(
    rf"""(?P<value>.*?(?:[\d}})]|\\pi)(?:\ (?:{"|".join(_SCALES)}))?)
    (?P<unit>(?:\ ?(?:%|\^\\circ\ ?[CF]?))? (?:(?:\ |\ ?/\ ?)[a-zA-Z][a-zA-Z.]*(?:\ ?\^\{{[23]\}})?){{0,4}})""",
    re.VERBOSE,
)
_BRACKETED_UNIT = re.compile(r"(?<=\d) ?\(([a-zA-Z][a-zA-Z. ]+)\)$")
_NOT_UNITS = re.compile(
    r"(?:hundred|thousand|[a-z]+illion)(?:th)?|dozen|score|gross|lakh|crore|half|halve|third|quarter|twice|double|triple"
    r"|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen|\w+tie)th|(?:twen|thir|for|fif|six|seven|eigh|nine)ty"
    r"|zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,}teen|infinity|either|possible"
    r"|squared|cubed|factorial|root|power|base|mod|plus|minus|negative|over|repeating|recurring"
    r"|and|not|but|nor|than|more|less|fewer|greater|least|most|max|maximum|minimum|above|below|under|unless|except"
    r"|maybe|perhaps|possibly|probably|about|approx|approximately|roughly|ish|guess|wrong|incorrect|false|etc"
)
_ABBREVIATIONS = {
    "meter": "m metre",
    "centimeter": "cm centimetre",
    "millimeter": "mm millimetre",
    "kilometer": "km kilometre",
    "inch": "in inche",
    "foot": "ft feet",
    "yard": "yd",
    "mile": "mi",
    "gram": "g",
    "milligram": "mg",
    "kilogram": "kg",
    "pound": "lb",
    "ounce": "oz",
    "liter": "l litre",
    "milliliter": "ml millilitre",
    "second": "s sec",
    "minute": "min",
    "hour": "h hr",
    "year": "yr",
    "newton": "n",
    "joule": "j",
    "watt": "w",
    "volt": "v",
    "hertz": "hz",
    "mile per hour": "mph",
    "kilometer per hour": "kph",
    "dollar": "usd",
    "percent": "%",
    "degree": "^\\circ deg",
    "radian": "rad",
    "per": "/ a an",
    "square": "sq ^{2}",
    "cubic": "cu ^{3}",
}
_UNITS = {short: unit for unit, shorts in _ABBREVIATIONS.items() for short in shorts.split()}


def number(text: str) -> Fraction | None:
    match = _NUMBER.fullmatch(text)
    if not match:
        return None
    if match["decimal"]:
        value = Fraction(match["decimal"]) * Fraction(10) ** int(match["power"] or match["power2"] or 0)
    elif period := match["period"]:
        places = len(match["start"].partition(".")[2])
        value = Fraction(f"0{match['start']}0") + Fraction(int(period), (10 ** len(period) - 1) * 10**places)
    else:
        top, bottom = int(match["top"] or match["top2"]), int(match["bottom"] or match["bottom2"])
        whole = match["whole"] or match["whole2"]
        if bottom == 0 or (whole and not 0 < top < bottom):
            return None
        value = int(whole or 0) + Fraction(top, bottom)
    return (-value if match["sign"] == "-" else value) * _SCALES.get(match["scale"], 1)


def measured(text: str) -> tuple[str, str]:
    """Return a value, and its unit spelt out, which is empty if it has none."""
    if price := re.fullmatch(r"(-?) ?\\\$ ?([^$]*)", text):
        value, rest = measured(price[1] + price[2])
        return value, rest if "dollar" in rest else f"dollar {rest}".strip()
    match = _MEASURED.fullmatch(_BRACKETED_UNIT.sub(r" \1", text))
    if not match or re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):  # there, degrees belong to the argument
        return text, ""
    words = re.findall(r"[%/]|\^\\circ|\^\{.\}|[a-zA-Z.]+", match["unit"])
    if words and re.fullmatch("[a-zA-Z/]", words[0]) and words[:3] != ["m", "/", "s"]:  # a variable, or a division
        return text, ""
    unit: list[str] = []
    for word in (word.lower().replace(".", "") for word in words):
        word = word.removesuffix("s") if len(word) > 2 else word
        is_product = len(word) < 3 or word in ascii_lowercase or not re.search("[aeiouy]", word)
        if _NOT_UNITS.fullmatch(word) or (is_product and word not in _UNITS and unit != ["degree"]):
            return text, ""
        unit.insert(len(unit) - word.startswith("^{"), _UNITS.get(word, word))  # cm^2 is square cm
    return match["value"], " ".join(unit)
