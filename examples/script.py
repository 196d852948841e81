"""The shortest use: draw a dog into dog.png."""

from ortdiffusion import Pipeline

with Pipeline("demo") as pipe:
    result = pipe.generate("Draw a dog", steps=20, seed=1)
print(result.save("dog.png"))
