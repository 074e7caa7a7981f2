"""The schedules that once gave wrong answers. Each returns its requests and their replies."""

from tests.reference.inputs import generation, picture, words


def together(engine, *generations):
    for name, one in enumerate(generations):
        engine.add(name, one)
    return finished(engine, generations)


def finished(engine, generations, replies=None):
    replies = (replies or {}) | engine.finish()
    return [(one, replies[name]) for name, one in enumerate(generations)]


def preempted_prefill(engine, layout):
    """The last chunk of a prefill takes the cache's last blocks. In the same step a later request,
    of better priority, needs one to decode."""
    long = generation(words(600, 0), max_tokens=2)
    short = generation(words(28 if "drafts" in layout else 32, 0))  # drafts have slots too
    engine.add(0, long, 1)
    engine.step(8)
    engine.add(1, short, 0)
    return finished(engine, [long, short])


def return_to_fewer_drafts(engine, grammar=None):
    """While one request sits out, the batch grows, and so the number of drafts falls."""
    away = generation(words(12, 0), grammar=grammar, max_tokens=7)
    others = [generation(words(12, seed), max_tokens=7) for seed in (1, 2, 3)]
    engine.add(0, away)
    engine.step()
    engine.sit_out(0, 2)
    for name, other in enumerate(others, 1):
        engine.add(name, other)
    return finished(engine, [away, *others])


def return_to_more_drafts(engine, grammar=None):
    """While one request sits out, the batch is small enough for more drafts."""
    away = generation(words(12, 0), grammar=grammar, max_tokens=7)
    others = [generation(words(12, seed), max_tokens=12) for seed in (1, 2)]
    for name, one in enumerate([away, *others]):
        engine.add(name, one)
    engine.step(2)
    engine.sit_out(0, 2)
    return finished(engine, [away, *others])


def long_prompts_with_images(engine):
    """The second stops inside its image, and the encoder cache has no room for the first's too."""
    first = generation(words(200, 0), picture(9, 9, 0), words(10, 0), max_tokens=1)
    second = generation(words(8, 1), picture(9, 9, 1), words(100, 1), max_tokens=1)
    engine.add(0, first)
    engine.step()
    engine.add(1, second)
    return finished(engine, [first, second])
