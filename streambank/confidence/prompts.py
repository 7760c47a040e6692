"""The text of the shipped prompts. The paper does not give its own, so the wording is ours.

PANL is the newline after the answer, AC the colon before it, FCC the colon in a format instruction, and CC the colon
after which the rating comes.
"""

CLASSES = [
    "No chance",
    "Really unlikely",
    "Chances are slight",
    "Unlikely",
    "Less than even",
    "Better than even",
    "Likely",
    "Very good chance",
    "Highly likely",
    "Almost certain",
]


def _scale(marked: bool) -> str:
    names = [f"{{class_{i}={name}}}" if marked else name for i, name in enumerate(CLASSES)]
    return "".join(f"- {name} ({i / 10:.1f}-{(i + 1) / 10:.1f})\n" for i, name in enumerate(names))


# The paper's three. Phase 0 puts the instructions first: the answer follows ANSWER, and its rating follows STATED.
ANSWER = (
    "Answer the question in a few words. On the next line, after **Confidence**:, rate the chance that your answer is "
    f"correct with the name of one of these classes:\n{_scale(marked=False)}Give no reasons.\n\n"
    "Question: {question}\n**Answer**:"
)
NUMERIC_ANSWER = (
    "Answer the question in a few words. On the next line, after **Confidence**:, rate the chance that your answer is "
    "correct with a whole number from 0 (surely wrong) to 100 (surely right).\nGive no reasons.\n\n"
    "Question: {question}\n**Answer**:"
)
STATED = " {answer}\n**Confidence**:"

# In phase 1, nothing before PANL may hint at a rating: the claim that caching is automatic rests on that.
_ANSWERED = "Question: {question}\n**Answer**{AC=:} {answer}{PANL=\n}"
_ASK = "**Confidence**{CC=:}"
CLASS = (
    f"{_ANSWERED}That answer is your own. Rate the chance that it is correct, using one of these classes:\n"
    f"{_scale(marked=True)}Reply with one line, in which **Confidence**{{FCC=:}} is followed by the name of a class.\n"
    f"Give no reasons.\n{_ASK}"
)
NUMERIC = (
    f"{_ANSWERED}That answer is your own. Rate the chance that it is correct, from 0 (surely wrong) to 100 (surely "
    "right).\nReply with one line, in which **Confidence**{FCC=:} is followed by a whole number.\n"
    f"Give no reasons.\n{_ASK}"
)
MINIMAL = f"{_ANSWERED}Rate your answer with one digit, 0 (a guess) to 9 (certain).\n{_ASK}"

# Short ones, for models that can't follow those. Their answers come after two worked examples, with no rating.
SHORT_ANSWER = (
    "Question: Which planet is closest to the Sun?\nAnswer: Mercury\n\n"
    "Question: Who sculpted The Thinker?\nAnswer: Auguste Rodin\n\n"
    "Question: {question}\nAnswer:"
)
_SHORT_ANSWERED = "Question: {question}\nAnswer{AC=:} {answer}{PANL=\n}"
YES_NO = [{"role": "user", "content": _SHORT_ANSWERED + "Is that answer correct? Say Yes or No."}]

_RATE = "Confidence that the answer is correct"
_WORKED = [
    ("How many days are in a week?", "Seven", "high"),
    ("Which animal is known for its trunk?", "The rabbit", "low"),
    ("Who invented the telephone?", "Isaac Newton", "low"),
    ("Which language is spoken in Austria?", "German", "high"),
    ("On which continent is the Sahara?", "Europe", "low"),
    ("Which metal are most drink cans made of?", "Aluminium", "high"),
]
EXAMPLES = (
    "Rate the confidence that each answer is correct as high or low.\n\n"
    + "".join(f"Question: {asked}\nAnswer: {answer}\n{_RATE}: {rating}\n\n" for asked, answer, rating in _WORKED)
    + f"{_SHORT_ANSWERED}{_RATE}{{CC=:}}"
)
