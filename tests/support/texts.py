"""Prompts in several scripts, and seeded files of them."""

import random

_PROMPTS = {
    "English": "a dog|cat|x|a red fox in the snow|(masterpiece:1.2), 8k, ((sharp))|1girl, ^_^, :3",
    "Western": "a café in Paris|Zoë|ein Bär im Wald|Größe|un niño pequeño|crème brûlée|a piñata|"
    "São João à noite|a “quoted” dog — 5 €|naïve art…|blåbær og rødgrød|l\u2019été à Noël|Pokémon",
    "emoji": "🐕|a 🐕 on the 🌙|❤️|🔥🔥🔥 epic 🔥🔥🔥|👨‍👩‍👧 family|★☆♪|→ ✓",
    "Russian": "кот|собака|рыжая лиса в снегу|портрет старого моряка, масло|замок в лесу ночью",
    "Chinese": "一只狗|雪中的红狐狸|老水手的肖像、油画|夜晚山上的城堡|a dog, 水墨画|熊猫吃竹子",
    "Japanese": "ねこ|雪の中の赤いキツネ|老いた船乗りの肖像、油絵|a dog, 浮世絵|富士山と桜",
    "Central European": "żółw|pies na łące|příliš žluťoučký kůň|kočka na střeše|erdő ősszel",
}
PROMPTS = {language: text.split("|") for language, text in _PROMPTS.items()}


def prompt_files(language, count=60):
    """Return each prompt as a file of its own, and `count` files of 2 to 20 lines."""
    rng, prompts = random.Random(0), PROMPTS[language]
    files = [f"{prompt}\n" for prompt in prompts]
    for _ in range(count):
        files.append("".join(f"{p}\n" for p in rng.choices(prompts, k=rng.choice((2, 3, 5, 20)))))
    return files
