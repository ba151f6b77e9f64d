#!/usr/bin/env bash
# One task of the array that slurm.py submits. Edit the resources for your cluster.
#SBATCH --job-name=pb-sac
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
exec "$@"
