"""Chat templates that behave as those of well-known models do, and a tokeniser for them."""

import string

import tokenizers
import transformers as hf

from tests.lens.check.models import tiny

PLAIN = (
    "{% for m in messages %}{{ '<go>' + m.role + '\\n' + m.content + '<end>\\n' }}{% endfor %}"
    "{{ '<go>assistant\\n' if add_generation_prompt }}"
)
"""As SmolLM2's, it has no place for tools, calls or reasoning."""

THINKING = """
{%- if tools %}{{ '<go>system\\n' + tools | tojson + '<end>\\n' }}{% endif %}
{%- set seen = namespace(question=0) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- set answer = m.content.split('</think>')[-1].lstrip('\\n') %}
    {%- set inline = m.content.split('</think>')[0].split('<think>')[-1] %}
    {%- set thought = m.reasoning_content or (inline if '</think>' in m.content else '') %}
    {{- '<go>assistant\\n' }}
    {%- if loop.index0 > seen.question and (loop.last or thought) %}
      {{- '<think>\\n' + thought.strip('\\n') + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- answer }}
    {%- for call in m.tool_calls %}
      {{- '\\n' if answer or not loop.first }}
      {{- '<call>' + call.function | tojson + '</call>' }}
    {%- endfor %}
    {{- '<end>\\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<go>user\\nresult: ' + m.content + '<end>\\n' }}
  {%- else %}
    {{- '<go>' + m.role + '\\n' + m.content + '<end>\\n' }}
  {%- endif %}
{%- endfor %}
{{- '<go>assistant\\n' if add_generation_prompt }}"""
"""As Qwen3's, it drops the reasoning before the last question, and fills in any that is absent."""

DATED = """
{%- set day = strftime_now('%d %b %Y') if strftime_now is defined else 'some day' %}
{{- '<go>system\\nToday: ' + day + '\\n' }}
{%- if messages[0].role == 'system' %}
  {{- messages[0].content }}{% set messages = messages[1:] %}
{%- endif %}
{{- '<end>' }}
{%- for m in messages %}
  {{- '<go>' + m.role + '\\n\\n' }}
  {%- if loop.first and tools is not none %}{{ tools | tojson(indent=2) }}{% endif %}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('One call at a time') }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- call.name + ' ' + call.arguments | tojson + '<wait>' }}
  {%- else %}
    {{- (m.content | tojson if m.role == 'tool' else m.content | trim) + '<end>' }}
  {%- endif %}
{%- endfor %}
{{- '<go>assistant\\n\\n' if add_generation_prompt }}"""
"""As Llama 3's, it gives the date, puts tools in the first question, and ends a call otherwise."""

CHANNELS = """
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- if m.thinking and (loop.last or m.tool_calls) %}
      {{- '<go>assistant aside:' + m.thinking + '<end>' }}
    {%- endif %}
    {%- if m.tool_calls %}
      {%- set call = m.tool_calls[0].function %}
      {{- '<go>assistant to ' + call.name + ':' + call.arguments | tojson + '<wait>' }}
    {%- else %}
      {{- '<go>assistant final:' + m.content + '<end>' }}
    {%- endif %}
  {%- else %}
    {%- if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No call') }}
    {%- endif %}
    {{- '<go>' + m.role + ':' + m.content + '<end>' }}
  {%- endif %}
{%- endfor %}
{{- '<go>assistant' if add_generation_prompt }}"""
"""As gpt-oss's, it knows reasoning as `thinking`, and writes it as a message of its own."""

_SPECIAL = ["<unk>", "<go>", "<end>", "<wait>"]
_MERGES = [("t", "h"), ("th", "e"), ("a", "n"), ("i", "n"), ("e", "r")]


def tokenizer(template=THINKING, *, reverse=False):
    """A token for each character, and a few longer ones: a text has more than one spelling."""
    letters = string.printable[::-1] if reverse else string.printable
    names = [*_SPECIAL, *letters, *map("".join, _MERGES)]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(names)}, _MERGES, unk_token="<unk>")
    core = tokenizers.Tokenizer(model)
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(_SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )


def language_model(seed=0):
    """It has spare rows after its tokens."""
    settings = {"vocab_size": 112, "num_hidden_layers": 1, "eos_token_id": [2, 3]}
    return tiny("LlamaForCausalLM", seed, **settings)


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", *calls, **more):
    """Each call is the place that it asks about."""
    functions = [{"name": "find", "arguments": {"place": place}} for place in calls]
    called = {"tool_calls": [{"type": "function", "function": x} for x in functions]}
    return {"role": "assistant", "content": content, **(called if calls else {}), **more}


RESULT = {"role": "tool", "content": "rain"}
TOOLS = [{"type": "function", "function": {"name": "find"}}]
