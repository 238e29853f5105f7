# 20 Newsgroups, the by-date split with headers kept. Run: dvc repro studies/newsgroups/dvc.yaml

datasets:
  newsgroups:
    source: newsgroups

experiments:
  mlp:
    dataset: newsgroups
    framework: torch
    model: mlp
    seed: 0

  # The parts of the blend. Each is trained again on all the training posts.
  wide:
    dataset: newsgroups
    framework: torch
    model: mlp
    network: {hidden: [256], dropout: 0.8}
    refit: true

  characters:
    dataset: newsgroups
    framework: torch
    model: mlp
    text: {characters: true, max_words: 100000, min_texts: 2}
    network: {hidden: [64]}
    refit: true

  pairs:
    dataset: newsgroups
    framework: torch
    model: mlp
    text: {ngrams: 2, max_words: 200000, min_texts: 2}
    network: {hidden: [64]}
    refit: true

blends:
  all: {dataset: newsgroups, of: [wide, characters, pairs]}
