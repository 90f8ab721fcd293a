"""Small chat templates, each of which writes reasoning and calls the way one family of models does."""


def template(
    call, *, before="", between="", after="", thought="", answer="{{ m.content }}", prompt="", check="", macros=""
):
    """`call` is rendered with `c`, its `name` and its `args`."""
    return (
        macros + "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}" + check + "<|im_start|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% if m.reasoning_content %}" + thought.replace("THOUGHT", "{{ m.reasoning_content }}") + "{% endif %}"
        "{% if m.content %}" + answer + "{% endif %}{% if m.tool_calls %}{{ " + repr(before) + " }}"
        "{% for c in m.tool_calls %}{% set name, args = c.function.name, c.function.arguments %}" + call
        + "{{ " + repr(between) + " if not loop.last }}{% endfor %}{{ " + repr(after) + " }}{% endif %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ " + repr(prompt) + " }}{% endif %}"
    )  # fmt: skip


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}"


def each(text):
    return "{% for k, v in args.items() %}" + text + "{% endfor %}"


JSON = "{{ args | tojson }}"
NAMED = '{"name": "{{ name }}", "arguments": ' + JSON
VALUE = "{{ v if v is string else v | tojson }}"
THINK = "<think>\nTHOUGHT\n</think>\n\n"
NINE = refusing("m.tool_calls and m.tool_calls[0].id | length != 9")
_GEMMA = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, w in v | dictsort %}{{ k }}:{{ show(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for w in v %}{{ show(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro show(v) %}{% if v is mapping %}{% for k, w in v.items() %}<|ns|><{{ k }}>{{ show(w) }}<|ns|></{{ k }}>{% endfor %}"
    "{% elif v is iterable and v is not string %}{% for w in v %}<|ns|><item>{{ show(w) }}<|ns|></item>{% endfor %}"
    "{% else %}" + VALUE + "{% endif %}{% endmacro %}"
)
FAMILIES = {
    "hermes": template("<tool_call>\n" + NAMED + "}\n</tool_call>", between="\n", thought=THINK),
    "qwen-xml": template("<tool_call>\n<function={{ name }}>\n" + each("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n") + "</function>\n</tool_call>", between="\n", thought=THINK, prompt="<think>\n"),
    "seed": template("<seed:tool_call><function={{ name }}>" + each("<parameter={{ k }}>{{ v }}</parameter>") + "</function></seed:tool_call>"),
    "cdata": template('<function name="{{ name }}">' + each('<param name="{{ k }}">{{ "<![CDATA[" ~ v ~ "]]>" if v is string and "<" in v else v }}</param>') + "</function>", between="\n"),
    "headed": template("<|model|>{{ name }}<|json|>" + NAMED + "}<|done|>", thought="<|model|><|thought|>THOUGHT<|done|>", answer="<|model|><|text|>{{ m.content }}<|done|>", prompt="<|model|>").replace("if m.content", "if m.content is string"),
    "llama": template('{"name": "{{ name }}", "parameters": ' + JSON + "}", check=refusing("m.tool_calls and m.tool_calls[1:]")),
    "mistral-list": template(NAMED + ', "id": "{{ c.id }}"}', before="[TOOL_CALLS][", between=", ", after="]", check=NINE + refusing("m.role == 'user' and loop.index0 and loop.previtem.role == 'tool'")),
    "mistral-args": template("[TOOL_CALLS]{{ name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON, thought="[THINK]THOUGHT[/THINK]", check=NINE),
    "gemma": template("<|tool_call>call:{{ name }}{{ show(args) }}<tool_call|>", macros=_GEMMA, thought="<|channel>thought\nTHOUGHT<channel|>"),
    "harmony": template("{% if loop.first %} to=functions.{{ name }}<|channel|>commentary json<|message|>" + JSON + "{% endif %}", thought="<|channel|>analysis<|message|>THOUGHT<|end|><|start|>assistant", answer="<|channel|>final<|message|>{{ m.content }}"),
    "deepseek": template("<｜call｜>{{ name }}<｜sep｜>{{ '' + args }}<｜done｜>", before="<｜calls｜>", after="<｜all▁done｜>"),
    "typed-tags": template('<invoke name="{{ name }}">\n' + each('<parameter name="{{ k }}" string="{{ v is string | tojson }}">' + VALUE + "</parameter>\n") + "</invoke>\n", before="<calls>\n", after="</calls>"),
    "glm": template("<tool_call>{{ name }}" + each("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>") + "</tool_call>", thought="<own:think>THOUGHT</own:think>", prompt="<own:think>"),
    "kimi": template("<|call_begin|>functions.{{ name }}:{{ loop.index0 }}<|args|>" + JSON + "<|call_end|>", before="<|section|>", after="<|section_end|>"),
    "command-r": template('\n  {"tool_call_id": "{{ loop.index0 }}", "tool_name": "{{ name }}", "parameters": ' + JSON + "}", before="<|START_ACTION|>[", between=",", after="\n]<|END_ACTION|>", answer="<|START_RESPONSE|>{{ m.content }}<|END_RESPONSE|>"),
    "minimax": template('<|ns|><invoke name="{{ name }}">{{ show(args) }}<|ns|></invoke>\n', before="<|ns|><tool_call>\n", after="<|ns|></tool_call>", macros=_NESTED),
    "python": template("{{ name }}(" + each("{{ k }}={{ [v] | string | trim('[]') if v is string else v }}{{ ', ' if not loop.last }}") + ")", before="<|tool_call_start|>[", between=", ", after="]<|tool_call_end|>"),
    "bare-python": template("{{ name }}(" + each("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")", before="[", between=", ", after="]"),
}  # fmt: skip
