import pytest

from pagefit.errors import StartupError
from pagefit.models.chat import ConversationRejected, Message, load_chat_template
from pagefit.models.tokenizer import load_tokenizer
from tests.models.toy_tokenizers import write_byte_level

CONVERSATION = [
    Message("system", "a"),
    Message("system", "b"),
    Message("user", "c"),
    Message("assistant", "d"),
    Message("system", "e"),
    Message("user", "f"),
]
AS_GIVEN = "[system:a][system:b][user:c][assistant:d][system:e][user:f]"
ONE_SYSTEM = "[system:a\n\nb][user:c][assistant:d][user:e\n\nf]"
NO_SYSTEM = "[user:a\n\nb\n\nc][assistant:d][user:e\n\nf]"
RAISE = "{{ raise_exception('Not this way.') }}"


def load(folder, template):
    return load_chat_template(load_tokenizer(write_byte_level(folder, template)))


def template_that(does, when):
    turn = "[{{ m.role }}:{{ m.content }}]"
    body = "{% if " + when + " %}" + does + "{% else %}" + turn + "{% endif %}"
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize("does", ["", RAISE], ids=["drops", "raises"])
@pytest.mark.parametrize(
    ("when", "prompt"),
    [
        ("false", AS_GIVEN),
        ("m.role == 'system' and not loop.first", ONE_SYSTEM),
        ("m.role == 'system'", NO_SYSTEM),
    ],
)
def test_system_messages_reach_the_model_whatever_the_template(tmp_path, does, when, prompt):
    assert load(tmp_path, template_that(does, when)).render(CONVERSATION) == prompt


@pytest.mark.parametrize(("does", "cause"), [("", "role assistant"), (RAISE, "Not this way")])
def test_a_conversation_that_cannot_be_shown_whole_is_rejected(tmp_path, does, cause):
    template = load(tmp_path, template_that(does, "m.role == 'assistant'"))
    with pytest.raises(ConversationRejected, match=cause):
        template.render(CONVERSATION)


def test_contents_are_never_run_as_a_template(tmp_path):
    template = load(tmp_path, template_that("", "false"))
    assert template.render([Message("user", "{{ 6 * 7 }}")]) == "[user:{{ 6 * 7 }}]"


def test_a_base_model_has_no_template(tmp_path):
    assert load(tmp_path, None) is None


@pytest.mark.parametrize("template", ["{% for m in messages %}", "{{ 1 / 0 }}", "no messages"])
def test_a_broken_template_stops_start_up(tmp_path, template):
    with pytest.raises(StartupError, match="chat template fails"):
        load(tmp_path, template)
