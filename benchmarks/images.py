"""Requests with images: their answers, their memory, and the time to their first token.

same        SmolVLM's greedy replies to drawn pictures, beside those of mlx-vlm, which it needs
photo       a 24-megapixel JPEG in 1536 MiB, the process's peak, and then the next turn about it
screenshot  1080p screenshots for Qwen3.5-4B's geometry with random weights; --small for a CPU
"""

from pagefit.backend import prepare

prepare()

import argparse
import base64
import io
import json
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import mlx.core as mx
import numpy as np
import psutil
from PIL import Image, ImageDraw

from benchmarks.client import plan, post, server
from benchmarks.geometry import GEOMETRIES
from pagefit.config.settings import Settings
from pagefit.config.sizes import MIB
from pagefit.core.request import Finished
from pagefit.models.loading.loader import load_model
from pagefit.server.openai.chat import read_chat
from pagefit.server.opening import start_engine
from tests.engine.driver import generate, greedy

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, NEW_TOKENS = "What shapes and colours do you see?", 24
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
QWEN_4B_ENCODER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
SMALL_ENCODER = {"depth": 2, "hidden_size": 128, "intermediate_size": 512, "num_heads": 2}
SMALL_TEXT = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512}


def drawn(width: int, height: int, seed: int) -> Image.Image:
    """A circle and a square side by side, in colours that the seed picks."""
    colours = np.random.default_rng(seed).permutation(["red", "blue", "green", "orange"])
    image, side = Image.new("RGB", (width, height), "white"), min(width // 3, height * 2 // 3)
    pen, top = ImageDraw.Draw(image), (height - side) // 2
    for shape, colour, middle in zip((pen.ellipse, pen.rectangle), colours, (1, 3), strict=False):
        left = width * middle // 4 - side // 2
        shape((left, top, left + side, top + side), fill=str(colour))
    pen.text((4, 4), str(seed), fill="black")
    return image


def editor(seed: int) -> Image.Image:
    """A screen full of smoothed text, which takes far longer to decode than plain shapes do."""
    image, chance = Image.new("RGB", (1920, 1080), "#1e1e1e"), np.random.default_rng(seed)
    pen, lines = ImageDraw.Draw(image), Path(__file__).read_text().splitlines()
    for left in (8, 648, 1288):
        for top in range(0, 1080, 18):
            colour = tuple(chance.integers(128, 256, 3))
            pen.text((left, top), chance.choice(lines), fill=colour, font_size=14)
    return image


def asking(image: Image.Image, kind: str = "PNG") -> dict[str, Any]:
    image.save(file := io.BytesIO(), kind, quality=92)
    url = f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return {"role": "user", "content": parts}


def chat(url: str, messages: list[Any], tokens: int) -> tuple[str, int, float]:
    """The greedy reply, the prompt's tokens, and the seconds that the request took."""
    began = time.perf_counter()
    fields = {"messages": messages, "max_tokens": tokens, "temperature": 0}
    reply = post(f"{url}/v1/chat/completions", fields)
    text = reply["choices"][0]["message"]["content"]
    return text, reply["usage"]["prompt_tokens"], time.perf_counter() - began


def same() -> None:
    from huggingface_hub import snapshot_download
    from mlx_vlm.models.cache import make_prompt_cache
    from mlx_vlm.utils import load_model as load_oracle
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    pictures = [drawn(*size, seed) for seed, size in enumerate([(900, 200), (640, 300)])]
    with server(SMOLVLM, "--log-level=warning") as url:
        ours = [chat(url, [asking(picture)], NEW_TOKENS)[:2] for picture in pictures]
    folder = Path(snapshot_download(SMOLVLM, local_files_only=True, allow_patterns="*.json"))
    model, tokenizer = load_oracle(folder), AutoTokenizer.from_pretrained(folder)
    model.set_dtype(mx.float32)
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, 64)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    for picture, own in zip(pictures, ours, strict=True):
        inputs = processor(text=text, images=[picture], return_tensors="np")
        ids, cache, reply = (
            mx.array(inputs["input_ids"]),
            make_prompt_cache(model.language_model),
            [],
        )
        logits = model(ids, mx.array(inputs["pixel_values"]), cache=cache).logits
        while len(reply) < NEW_TOKENS and tokenizer.eos_token_id not in reply:
            reply.append(int(logits[0, -1].argmax()))
            logits = model.language_model(mx.array([reply[-1:]]), cache=cache).logits
        theirs = tokenizer.decode(reply, skip_special_tokens=True), ids.size
        print(f"{picture.size}: {'the same' if own == theirs else f'NOT {theirs}'}: {own}")


def photo() -> None:
    grain = np.random.default_rng(0).integers(0, 24, (4000, 6000, 1), np.uint8)
    asked = asking(Image.fromarray(np.maximum(drawn(6000, 4000, 0), grain) - grain), "JPEG")
    with server(SMOLVLM, "--memory-budget=1536MiB", "--log-level=warning") as url:
        (process,), done, resident = psutil.Process().children(), threading.Event(), []

        def watch() -> None:
            while not done.wait(0.005):
                resident.append(process.memory_info().rss)

        threading.Thread(target=watch, daemon=True).start()
        _, tokens, first_s = chat(url, [asked], 1)
        answer = {"role": "assistant", "content": chat(url, [asked], NEW_TOKENS)[0].strip()}
        later = {"role": "user", "content": "Which of them is on the left?"}
        next_s = chat(url, [asked, answer, later], 1)[2]
        done.set()
    print(f"A body of {len(json.dumps(asked)) / MIB:.1f} MiB, {tokens} tokens: {answer['content']}")
    print(f"The process's peak: {max(resident) / MIB:.0f} MiB")
    print(
        f"First token: {first_s:.2f} s. Next turn: {next_s:.2f} s, {first_s / next_s:.0f}x sooner"
    )


def screenshot(is_small: bool) -> None:
    text = json.loads((GEOMETRIES / "qwen3.5-4b" / "config.json").read_text())
    config = {"model_type": "qwen3_5", "text_config": text | (SMALL_TEXT if is_small else {})}
    config["vision_config"] = SMALL_ENCODER if is_small else QWEN_4B_ENCODER
    asked = [asking(editor(seed)) for seed in range(2 if is_small else 6)]
    windows = [asking(editor(0).crop((0, 0, 1920 - 64 * n, 1080))) for n in range(1, len(asked))]
    flags = "--random-weights", "--max-context=4096", "--decode-concurrency=1", "--no-prefix-cache"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        predicted = plan(folder, *flags, "--images=1", "--context=128")
        with server(folder, *flags, f"--chat-template={TEMPLATE}", "--log-level=warning") as url:
            (_, tokens, first_s), *later = (chat(url, [each], 1) for each in asked)
            resized_s = [chat(url, [each], 1)[2] for each in windows]
        peak_bytes = peak_of(folder, asked[0])
    print(f"{tokens} tokens on {predicted['device']}. With loading the encoder: {first_s:.3f} s")
    print(f"First token, median of {len(later)} new images: {median(s for *_, s in later):.3f} s")
    print(f"The same for images of new sizes, a little narrower: {median(resized_s):.3f} s")
    print(f"Peak: {peak_bytes / MIB:.0f} MiB. Predicted: {predicted['peak_bytes'] / MIB:.0f}")


def peak_of(folder: str, message: dict[str, Any]) -> int:
    """MLX's peak during a first request. A server's own figure includes drawing the weights."""
    limits = {"max_context": 4096, "decode_concurrency": 1, "prefix_cache": False}
    settings = Settings(model=folder, random_weights=True, chat_template=TEMPLATE, **limits)
    engine, catalog = start_engine(settings, load_model)
    job, _ = read_chat({"messages": [message]}, catalog.for_chat(None).served())
    mx.reset_peak_memory()
    replies = generate(engine, greedy(job.prompts[0], 1, images=job.images))
    engine.stop()
    assert replies.endings == [Finished("length")], replies.endings
    return mx.get_peak_memory()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["same", "photo", "screenshot"])
    parser.add_argument("--small", action="store_true", help="a shrunken geometry")
    options = parser.parse_args()
    if options.what == "screenshot":
        screenshot(options.small)
    else:
        {"same": same, "photo": photo}[options.what]()


if __name__ == "__main__":
    main()
