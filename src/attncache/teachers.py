"""Base classes for custom teachers in other packages."""

from attncache.extract.teachers.base import Canvas, DenseTeacher, Teacher, TeacherConfig

__all__ = ["Canvas", "DenseTeacher", "Teacher", "TeacherConfig"]
