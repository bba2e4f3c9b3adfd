"""A stand-in for the benchmark's tokenizer."""


class Characters:
    def encode(self, content, room=0):
        text = content if isinstance(content, str) else "|".join(each.content for each in content)
        return [*map(ord, text)]

    def decode(self, output):
        return "".join(map(chr, output))
