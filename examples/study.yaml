model: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
data: answers.csv
out: study-out
template: "Question: {question}\nAnswer: {answer}{PANL=\n}Is that right{CC=?}"

extract:
  positions: ["answer[-1]", PANL, CC]
  layers: [8, 16, 24]
  all_tokens: false

selections:
  right: {where: {correct: true}, n: 25}
  wrong: {where: {correct: false}, n: 25}
  test: {exclude: [right, wrong], n: 10, seed: 1}

probes:
  correct: {target: correct, groups: question}

sweeps:
  steering:
    trials: test
    steer: {high: right, low: wrong, scale: 0.03, strength: [-5, 5]}
    layers: [8, 16, 24]
    readout: [" No", " Yes"]
    values: [0, 1]
  swap:
    trials: test
    replace: {donors: {pool: wrong, bins: 2}}
    layers: [16]
    positions: [PANL, CC]
    readout: [" No", " Yes"]
