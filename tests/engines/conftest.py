import os

import loopback

os.environ |= loopback.ENVIRONMENT  # before an engine or Triton is imported
