"""A model's text files on a vocabulary of bytes, to read replies and follow grammars with no model or server."""

import json

import tokenizers
from llguidance import LLMatcher, LLTokenizer

from slotserve.sampling import SamplingParams
from slotserve.server.engine import Output
from slotserve.server.service.choice import Choice
from slotserve.server.service.preparation import Prepared
from slotserve.server.service.request import Request, joined
from slotserve.server.text.chat import Conversation
from slotserve.server.text.grammar_trial import compile_grammar
from slotserve.server.text.grammars import GrammarWriter, ToolUse
from slotserve.server.text.model_text import ModelText

from .templates import control_tokens_of

HI = {"role": "user", "content": "Hi"}


class Family:
    """`tokens` says what the template's markers are in the vocabulary: "special", "added", or with None, text."""

    def __init__(self, folder, template, tokens="special", **settings):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        model = tokenizers.models.BPE({character: id_ for id_, character in enumerate(alphabet)}, [])
        self.letters, inner = tokenizers.Tokenizer(model), tokenizers.Tokenizer(model)
        for one in (self.letters, inner):
            one.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            one.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens(["<|im_end|>", "<|im_start|>"])
        if tokens:
            (inner.add_special_tokens if tokens == "special" else inner.add_tokens)(control_tokens_of(template))
        folder.mkdir(exist_ok=True)
        inner.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(template)
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "bos_token": ""}))
        self.text = ModelText(folder, **settings)
        self.format = self.text.chat.reply_format
        self.vocabulary = LLTokenizer(inner.to_str(), eos_token=256)
        self.asked = self.prompt()

    def prompt(self, messages=(HI,), tools=(), **fields):
        chat = self.text.chat
        return chat.encode(chat.render(Conversation(messages=list(messages), tools=tools, **fields)))

    def ids(self, text):
        return self.text.tokenizer.inner.encode(text).ids

    def spelled(self, text):
        return self.letters.encode(text).ids

    def written(self, calls, tools):
        """The tokens in which the template writes an assistant's calls. Markers in the values are spelled out."""
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        listed = [{"id": f"c{at}", "type": "function", "function": one} for at, one in enumerate(functions)]
        turn = {"role": "assistant", "content": "", "tool_calls": listed}
        tokens = self.prompt([HI, turn], tools, add_generation_prompt=False).tokens[
            len(self.prompt([HI], tools).tokens) :
        ]
        for ending in ("<|im_end|>\n", "<|call|>"):
            if tokens[-len(ids := self.ids(ending)) :] == ids:
                return tokens[: -len(ids)]
        raise AssertionError("the turn does not end")

    def read(self, reply, tools=(), *, finish="stop", variables=None, **use):
        """A reply, in text or tokens, as one delta."""
        use = ToolUse(tools=tools, **use)
        request = Request(inputs=[Conversation(messages=[HI])], input_field="messages", sampling={}, tool_use=use)
        prompt = self.prompt(variables=variables) if variables else self.asked
        prepared = Prepared(prompt, SamplingParams(), self.text.chat.reasoning_after(prompt))
        choice = Choice(request, prepared, self.text, use.signatures, None, 0)
        output = Output(0, tokens=self.ids(reply) if isinstance(reply, str) else list(reply), finish_reason=finish)
        deltas, is_done = [], False
        while not is_done:
            delta, is_done = choice.read(output)
            deltas.append(delta)
        return joined(deltas)

    def grammar(self, tools=(), output=None, variables=None, **use):
        def special_id(marker):
            token = self.text.tokenizer.inner.token_to_id(marker)
            return token if token is not None and self.vocabulary.is_special_token(token) else None

        reasoning = self.text.chat.reasoning_after(self.prompt(variables=variables or {}))
        source = GrammarWriter(special_id).write(output, ToolUse(tools=tools, **use), self.format, reasoning)
        compile_grammar(source.kind, source.without_token_ids, LLTokenizer("byte"))
        return compile_grammar(source.kind, source.text, self.vocabulary)

    def accepts(self, grammar: LLMatcher, reply):
        tokens, matcher = self.ids(reply) if isinstance(reply, str) else list(reply), grammar.deep_copy()
        for token in tokens:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume_token(token)
        return matcher.is_accepting()


def calls_in(pieces):
    """Each call's name, and its arguments as text."""
    calls = []
    for piece in pieces:
        if piece.kind == "call":
            calls.append((piece.text, ""))
        elif piece.kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + piece.text)
    return calls
