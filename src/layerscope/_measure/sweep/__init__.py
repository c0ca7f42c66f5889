"""summary or bench over many models: in parallel, isolated and resumable."""
