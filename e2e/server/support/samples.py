"""Real text and photographs that come with Python and its packages."""

import io
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import skimage.data
from PIL import Image


def paragraphs() -> list[str]:
    """Python's language reference and the system's licences: headings, code and prose, shuffled."""
    documents = [*topics.values(), *(path.read_text() for path in sorted(Path("/usr/share/common-licenses").iterdir()))]
    found = {" ".join(part.split()) for document in documents for part in re.split(r"\n\s*\n", document)}
    texts = sorted(text for text in found if re.search(r"[a-z]{3}", text))
    random.Random(1).shuffle(texts)
    return texts


def photograph(name: str) -> Image.Image:
    return Image.open(Path(skimage.data.__file__).parent / name).convert("RGB")


def encoded(image: Image.Image, form: str, **options: object) -> bytes:
    content = io.BytesIO()
    image.save(content, form, **options)
    return content.getvalue()


def jpegs(count: int) -> list[bytes]:
    """Different crops of four photographs, each about as large as an ImageNet picture."""
    chance = random.Random(1)
    photographs = [photograph(name) for name in ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")]
    crops = []
    for _ in range(count):
        image = chance.choice(photographs)
        left, top, right, bottom = (chance.randrange(40) for _ in range(4))
        crops.append(encoded(image.crop((left, top, image.width - right, image.height - bottom)), "JPEG", quality=90))
    return crops
