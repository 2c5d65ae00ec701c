# yaml-language-server: $schema=job.schema.json
# Four ranks on this machine: rcx run configs/local.yaml
ranks: 4
command: [sh, -c, 'echo "rank $RCX_RANK of $RCX_SIZE: $GREETING"']
env:
  GREETING: hello
timeout: 1m
