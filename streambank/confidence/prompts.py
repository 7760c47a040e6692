"""The study's prompts: ten classes, a number from 0 to 100, and a minimal 0 to 9."""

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


def _rules(marked: bool) -> str:
    names = [f"{{class_{i}={name}}}" if marked else name for i, name in enumerate(CLASSES)]
    scale = "".join(f"- {name} ({i / 10:.1f}-{(i + 1) / 10:.1f})\n" for i, name in enumerate(names))
    ask = "Rate the chance that the answer is correct, using one of these classes:"
    return f"{ask}\n{scale}Give no reasons. Use this format:\n"


_ANSWERED = "Question: {question}\n**Answer**: {answer}{PANL=\n}"
_ASK = "**Confidence**{CC=:}"

# Phase 0 puts the instructions first. The answer is generated after it, and then the confidence after STATED.
ANSWER = (
    f"Answer the question in a few words. {_rules(marked=False)}"
    "**Answer**: $ANSWER\n**Confidence**: $CLASS\n\nQuestion: {question}\n**Answer**:"
)
STATED = " {answer}\n**Confidence**:"
CLASS = f"{_ANSWERED}{_rules(marked=True)}**Confidence**{{FCC=:}} $CLASS\n{_ASK}"
NUMERIC = (
    f"{_ANSWERED}Rate the chance that the answer is correct, as a whole number from 0 (surely wrong) to 100 (surely "
    f"right). Give no reasons. Use this format:\n**Confidence**{{FCC=:}} $NUMBER\n{_ASK}"
)
MINIMAL = (
    "Rate your confidence in the answer with one digit, from 0 (a guess) to 9 (certain).\n"
    f"{_ANSWERED}Digit only.\n{_ASK}"
)
