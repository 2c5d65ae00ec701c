# yaml-language-server: $schema=job.schema.json
# The training example on the hosts of hosts.txt. Build it first:
#   rcx cc -O2 examples/train/train.c -o train -lm
ranks: 4
hosts: hosts.txt
command: [../train, --epochs, 3]
stall_timeout: 2m
restarts: 1
log_dir: logs
