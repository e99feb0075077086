import transformers

from tests.diagnose.cases import kit

ARGUMENTS = {
    "use_cpu": True,
    "report_to": [],
    "save_strategy": "no",
    "disable_tqdm": True,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
}


def make_trainer(folder, model=None, callbacks=(), **options):
    rows = [{"input_ids": row, "labels": row} for row in kit.tokens()]
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | options)
    model = kit.transformer("llama") if model is None else model
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks))


def logged(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
