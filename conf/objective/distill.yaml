# Knowledge distillation: learn from objective.teacher.
name: distill
