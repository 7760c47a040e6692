# A CPU head and spot GPU workers on AWS. Fill in each CHANGE, and see docs/clusters.md.
cluster_name: streambank
auth_mode: token
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver runs here; jobs do not
    node_config:
      <<: &node
        ImageId: CHANGE-to-an-ubuntu-24.04-ami-with-nvidia-drivers
        # Without a group of your own, Ray makes one that opens SSH to the world.
        SecurityGroupIds: [CHANGE-to-a-group-that-admits-only-itself-and-ssh-from-you]
        IamInstanceProfile: {Arn: CHANGE-to-a-profile-that-can-use-the-bucket}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Arn: CHANGE-to-a-profile-that-can-use-the-bucket-and-launch-workers}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      <<: *node
      InstanceType: g6e.4xlarge  # 48 GB; Gemma 3 27B needs 80 GB, or gpus_per_worker on a larger node
      InstanceMarketOptions: {MarketType: spot}  # remove for on-demand
  cpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      <<: *node
      InstanceType: m6i.4xlarge
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/streambank: .
rsync_exclude: ["**/.git", "**/.venv*", "**/*.zarr", "**/demo-out"]
rsync_filter: [".gitignore"]

setup_commands:
  - test -x ~/venv/bin/pip || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/venv)
  - grep -q venv/bin ~/.profile || echo 'export PATH=$HOME/venv/bin:$PATH' >> ~/.profile
  - ~/venv/bin/pip install "$HOME/streambank[s3,datasets]"
head_setup_commands:
  - ~/venv/bin/pip install boto3
worker_setup_commands: []

head_start_ray_commands:
  - ~/venv/bin/ray stop
  - >-
    ulimit -n 65536; PATH=$HOME/venv/bin:$PATH ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - ulimit -n 65536; PATH=$HOME/venv/bin:$PATH ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
