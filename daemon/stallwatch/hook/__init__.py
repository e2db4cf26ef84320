"""The code that runs inside each rank. It must never harm the job."""
