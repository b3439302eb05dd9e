"""The tiny RL task: only a tool's result tells which of four colours is hidden."""

from outrider import Environment, Reward, Task, tool

COLOURS = ["red", "green", "blue", "gold"]
SETTINGS = {
    "precision": "fp32",
    "lora": {"rank": 8, "alpha": 16},
    "rl": {"tasks_per_step": 4, "group_size": 16, "learning_rate": 0.005, "schedule": "constant"},
    "limits": {"stop": [";"]},
    "dev": {"tasks": 16, "every": 10},
}


class Colours(Environment):
    max_turns = 2
    max_reply_tokens = 2

    def tasks(self, split):
        for number in range(40):
            yield Task(id=f"{split}{number}", prompt="?", hidden={"colour": COLOURS[number % 4]})

    @tool
    def peek(self) -> str:
        return self.task.hidden["colour"] + ";"

    def score(self, episode):
        right, looked = episode.answer == self.task.hidden["colour"], len(episode.calls) == 1
        return Reward(value=right + 0.5 * looked, success=right)


MORE_WORDS = ["fog;", "pass;", "next;"]
"""The tasks below need these in the model's vocabulary."""


class Foggy(Colours):
    """Every fifth task shows only fog, and has no right answer. "pass" abstains."""

    abstain_reward: float = 0.0

    def tasks(self, split):
        for number, task in enumerate(super().tasks(split)):
            hidden = task.hidden if number % 5 else {"colour": "fog"}
            yield task.model_copy(update={"hidden": hidden, "topic": "clear" if number % 5 else "fog"})

    def score(self, episode):
        right, abstained = "fog" != episode.answer == self.task.hidden["colour"], episode.answer == "pass"
        value = right + self.abstain_reward * abstained + 0.5 * (len(episode.calls) == 1)
        return Reward(value=value, success=right, metrics={"abstained": abstained})


class Noisy(Colours):
    """The tool is wrong on every fifth task, so no agent passes 80%."""

    prompt, shift = "?", 0

    def tasks(self, split):
        for number, task in enumerate(super().tasks(split)):
            shown = COLOURS[(number - self.shift + 2 * (number % 5 == 0)) % 4]
            yield Task(id=task.id, prompt=self.prompt, hidden=task.hidden | {"shown": shown})

    @tool
    def peek(self) -> str:
        return self.task.hidden["shown"] + ";"


class Shifted(Noisy):
    """The same tool, but the answer is the colour after the one shown. Only the prompt says so."""

    prompt, shift = "next;", 1


def save_colour_model(folder, more_words=()):
    """A random model whose few tokens are whole words, so that it can stumble on a call."""
    from support.models import save_tiny_model
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["?", "call peek();", *(f"{colour};" for colour in COLOURS), *more_words]
    backend = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\w+;"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["<start>", "<end>"])
    template = (
        "{% for m in messages %}<start>{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<start>{% endif %}"
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    return save_tiny_model(folder, "llama", tokenizer, hidden_size=64, initializer_range=0.1)
