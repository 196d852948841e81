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

# Lists in the code pages that Windows saves them in.
_LISTS = {
    "Hungarian cp1250": "egy öreg halász arcképe|gyönyörű tűzijáték a folyó fölött|őszi köd",
    "Czech cp1250": "děvče s červeným deštníkem|řeka v podzimním lese|zasněžená vesnice v noci",
    "Polish cp1250": "żółw na plaży|śnieg w górach nocą|łódź na jeziorze we mgle",
    "Russian cp1251": "девочка под красным зонтом|горы на рассвете|замок в лесу ночью",
    "German cp1252": "ein großer Hund auf der Straße|ein Löwe in der Wüste|ein Bär im Wald",
    "French cp1252": "un château près de la rivière|un garçon qui lit|marché de Noël à Paris",
    "Greek cp1253": "σκύλος στην παραλία|ηλιοβασίλεμα στο νησί|βουνά με χιόνι",
    "Turkish cp1254": "dağların üzerinde gün doğumu|yaşlı bir balıkçının portresi|göl kıyısında ev",  # noqa: RUF001
    "Hebrew cp1255": "חתול שחור על הגג|שקיעה במדבר|הרים מושלגים",
    "Lithuanian cp1257": "juoda katė ant stogo|miškas rūke|saulėlydis prie jūros",
    "Japanese cp932": "夜の東京の街|赤い傘を持った少女|海辺の白い家",
    "Chinese gbk": "海边的白色房子|撑着红伞的女孩|熊猫吃竹子",
    "Korean cp949": "눈 속의 붉은 여우|밤의 서울 거리|바닷가의 하얀 집",
}
LEGACY_LISTS = {name: text.replace("|", "\n") for name, text in _LISTS.items()}


def prompt_files(language, count=60):
    """Return each prompt as a file of its own, and `count` files of 2 to 20 lines."""
    rng, prompts = random.Random(0), PROMPTS[language]
    files = [f"{prompt}\n" for prompt in prompts]
    for _ in range(count):
        files.append("".join(f"{p}\n" for p in rng.choices(prompts, k=rng.choice((2, 3, 5, 20)))))
    return files
