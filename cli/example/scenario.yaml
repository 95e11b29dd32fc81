# Three services on 36 servers, for one day. Every figure is made up. Paths are relative to this file.
version: 1
curves: curves.csv
trace: rates.csv
maxUtilization: 0.8
host: {idleWatts: 250, loadWatts: 150, offWatts: 10, bootSeconds: 180}
servers:
  - {gpu: large, count: 12, capacity: {ranker: 900, vision: 520, embedder: 2400}}
  - {gpu: small, count: 24, capacity: {ranker: 620, vision: 170, embedder: 1900}}
services:
  - {name: ranker}
  - {name: vision}
  - {name: embedder}
# What training lends. Only the embedder is small enough to meet its target on a CPU.
surplus: {cores: 48, wattsPerCore: 5, coreSeconds: {embedder: 0.009}}
