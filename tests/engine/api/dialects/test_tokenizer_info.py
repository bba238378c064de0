"""`/tokenizer_info`, as lm-evaluation-harness uses it."""

from tests.support.checkpoints import CONTEXT_TOKENS, EOS


def test_the_end_token_and_the_template_are_given_as_text(agent):
    info = agent.client.get("/tokenizer_info").json()
    end = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert agent.client.post("/tokenize", json=end).json()["tokens"] == [EOS]
    assert (
        info["chat_template"].encode()
        == agent.coordinator.served.assets.files["chat_template.jinja"]
    )
    assert info["model_max_length"] == CONTEXT_TOKENS
