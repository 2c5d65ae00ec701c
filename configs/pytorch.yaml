# yaml-language-server: $schema=job.schema.json
# A script written for torchrun, which is copied to hosts that lack it.
hosts: ["host[1-2]"]
per_host: 1
command: [../examples/pytorch/train.py, --steps, 30]
grace: 2m
