"""The shortest use: draw a dog into dog.png, with the demo or the model that you name."""

import sys

from ortdiffusion import Pipeline

with Pipeline(sys.argv[1] if sys.argv[1:] else "demo") as pipe:
    result = pipe.generate("Draw a dog", steps=20, seed=1)
print(result.save("dog.png"))
