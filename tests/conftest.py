import os

# Without this, importing the Qualcomm backend downloads an SDK.
os.environ["EXECUTORCH_BUILDING_WHEEL"] = "1"
