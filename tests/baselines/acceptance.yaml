# Acceptance lengths. Written by `make baselines`: see docs/development.md.
tests/baselines/test_acceptance.py::test_acceptance_length[model-chain-greedy]:
  reference: 3.267
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-chain-sampled]:
  reference: 2.706
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-tree-greedy]:
  reference: 3.267
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-tree-sampled]:
  reference: 3.154
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-with-lookup-tree-greedy]:
  reference: 3.9
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-with-lookup-tree-sampled]:
  reference: 3.0
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[suffix-chain-greedy]:
  reference: 2.562
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[suffix-chain-sampled]:
  reference: 2.3
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[suffix-tree-greedy]:
  reference: 2.667
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[suffix-tree-sampled]:
  reference: 2.3
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[ngram-chain-greedy]:
  reference: 3.091
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[ngram-chain-sampled]:
  reference: 2.7
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[ngram-tree-greedy]:
  reference: 3.3
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[ngram-tree-sampled]:
  reference: 3.625
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[eagle3-chain-greedy]:
  reference: 3.626
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[eagle3-chain-sampled]:
  reference: 3.74
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[eagle3-tree-greedy]:
  reference: 3.727
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[eagle3-tree-sampled]:
  reference: 3.812
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-chain-greedy]:
  reference: 3.0
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-chain-sampled]:
  reference: 3.046
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-tree-greedy]:
  reference: 3.212
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-tree-sampled]:
  reference: 3.32
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[pard-chain-greedy]:
  reference: 3.382
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[pard-chain-sampled]:
  reference: 3.554
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[pard-tree-greedy]:
  reference: 3.511
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[pard-tree-sampled]:
  reference: 3.632
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash-chain-greedy]:
  reference: 3.444
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash-chain-sampled]:
  reference: 3.521
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash-tree-greedy]:
  reference: 3.532
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash-tree-sampled]:
  reference: 3.57
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx512 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-qwen3.5-chain-greedy]:
  reference: 2.58
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-qwen3.5-tree-sampled]:
  reference: 2.728
  runs: 2
  spread: 0.002
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-deepseek-chain-greedy]:
  reference: 2.481
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[mtp-deepseek-tree-sampled]:
  reference: 2.481
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash2-chain-greedy]:
  reference: 2.165
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash2-chain-sampled]:
  reference: 1.861
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash2-tree-greedy]:
  reference: 2.579
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dflash2-tree-sampled]:
  reference: 2.116
  runs: 2
  spread: 0.005
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dspark-chain-greedy]:
  reference: 2.14
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dspark-chain-sampled]:
  reference: 1.836
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dspark-tree-greedy]:
  reference: 2.499
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[dspark-tree-sampled]:
  reference: 2.183
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: bf16 weights for SmolLM2 and fp32 for the tiny models, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-rounded-chain-greedy]:
  reference: 3.062
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: weights as stored, unless the case rounds its draft, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[self-chain-greedy]:
  reference: 3.395
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: weights as stored, unless the case rounds its draft, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[translated-chain-greedy]:
  reference: 2.091
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: weights as stored, unless the case rounds its draft, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[translated-tree-sampled]:
  reference: 1.971
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: weights as stored, unless the case rounds its draft, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[model-rounded-tree-seeded]:
  reference: 3.0
  runs: 2
  spread: 0.0
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: weights as stored, unless the case rounds its draft, with fp32 arithmetic
tests/baselines/test_acceptance.py::test_acceptance_length[self-tree-seeded]:
  reference: 3.747
  runs: 2
  spread: 0.073
  hardware: AMD EPYC, with the avx2 and baseline builds
  precision: weights as stored, unless the case rounds its draft, with fp32 arithmetic
